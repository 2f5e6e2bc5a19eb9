"""What the launch plans of the kernel back ends share."""

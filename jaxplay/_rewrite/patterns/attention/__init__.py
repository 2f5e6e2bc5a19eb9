"""Recognises attention that is written as two products and a softmax."""

"""Embedding tables that are trained by rows, behind the optimizer's and the target's interfaces."""

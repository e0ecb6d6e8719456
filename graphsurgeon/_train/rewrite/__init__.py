"""Rewrites of a call that give an ordinary `nn.Module`."""

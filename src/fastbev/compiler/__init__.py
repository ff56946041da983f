"""From a torch module to a Program, the passes over it, and its writers. Needs PyTorch.

docs/compiler.md describes the way through.
"""

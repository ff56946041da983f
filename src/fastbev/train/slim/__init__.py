"""From a heavy model to a slim INT8 one. docs/slim.md is the manual."""

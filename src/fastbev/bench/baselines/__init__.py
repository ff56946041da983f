"""The library calls that fastbev is compared with. All that can be done ahead is not timed."""

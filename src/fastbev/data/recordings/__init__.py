"""Image sequences, videos and bags as moments in time. docs/recordings.md describes them."""

"""From recordings with no labels to a bundle: label, train, quantise and export."""

"""Image classification: networks, data sets, recipes, and the experiments built from them."""

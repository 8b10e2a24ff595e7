"""On the ranks: the engines that hold a model and its optimizer, and that score, update and save."""

"""Taking parts out of an input, as measures and perturbation explainers both do."""

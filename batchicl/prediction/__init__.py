"""What any predictor gives, and the rules over it: passages, priors, exact matches and abstention. It needs no LM."""

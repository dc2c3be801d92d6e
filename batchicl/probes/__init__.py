"""Linear models and features that need no LM: one scaler, ridge regression, logistic regression, and n-grams."""

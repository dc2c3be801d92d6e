"""The page behind `batchicl label`, and the file of labels that it and `batchicl suggest` keep."""

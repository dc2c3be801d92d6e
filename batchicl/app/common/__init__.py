"""The few parts that labelling and summaries both need."""

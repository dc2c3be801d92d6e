"""From probabilities to answers, and to the choice not to answer."""

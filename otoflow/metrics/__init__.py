"""Classification metrics, rater agreement and bootstrap intervals."""

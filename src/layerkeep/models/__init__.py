"""Small networks to train from scratch, and the classifier that puts heads on a backbone."""

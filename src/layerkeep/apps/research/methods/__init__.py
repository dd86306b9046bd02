"""Ways to learn a task sequence. Each says what the one training loop trains, and how to predict."""

"""Many runs of one recipe: planning them, running them side by side, and comparing them fairly."""

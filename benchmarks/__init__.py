"""Speed, memory and quality, each as a ratio to a peer or a limit measured in the same run."""

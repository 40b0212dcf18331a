"""Fine-tuning jobs at full size on one GPU, against the fastest stacks that people tune by hand."""

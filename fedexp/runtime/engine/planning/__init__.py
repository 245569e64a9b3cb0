"""Rules that select a stage's lowering and partition a cohort into blocks."""

"""The DVC stages. Each module defines `run_stage(study)`."""

"""The web app in which a clinician labels images, with active learning."""

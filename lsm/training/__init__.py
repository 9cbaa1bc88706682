"""Training that resumes exactly and divides between processes. Knows no family."""

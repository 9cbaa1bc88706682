# Contrast in counts, such as those of single cells
task: clvm_counts

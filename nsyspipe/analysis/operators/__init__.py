"""Give each kernel of a step its role in the model, and each role its time and floor."""

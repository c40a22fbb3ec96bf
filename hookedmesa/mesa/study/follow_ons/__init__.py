"""The 15 methods that followed the study, each with a control and on seeds that no fit saw."""

"""Turn command-line flags and TOML files into the models, tasks and measures of a run.

The entry points are `plan.Plan` and `catalogue.build_measures`. This module imports neither, so that a command can
validate its flags and data before torch is imported.
"""

__all__ = ["catalogue", "plan", "plugin_loader", "recipe_options", "resume_settings", "unused_options"]

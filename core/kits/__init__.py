"""One folder for each domain, with its data, models, tasks and drafts, written as plug-ins are."""

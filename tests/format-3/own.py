"""The plug-ins of these run folders."""


def fails_once(model, batch, step):
    return (model(batch["x"]) ** 2).mean() / (step != 10)


def first_letter(prompts, completions):
    return [float(completion[:1] == "a") for completion in completions]

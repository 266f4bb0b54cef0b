def near(model, batch):
    return (model(batch['x']) - 1) ** 2


def far(model, batch):
    return (model(batch['x']) + 1) ** 2

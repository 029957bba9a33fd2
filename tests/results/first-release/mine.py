import torch


def scaled(batch):
    return batch.gradient() * batch.inputs


def fit(model, inputs, labels, seed):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

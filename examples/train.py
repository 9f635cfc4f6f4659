"""Trains a small network, with an activation of its own, to tell a ring from its centre."""

import tenfuse as tn

device = tn.best_device()
points = tn.randn((1024, 2), device=device)
labels = (tn.sum(points * points, axis=1) > 1.4).astype(tn.int64)


class Model(tn.nn.Module):
    def __init__(self) -> None:
        self.weight = tn.nn.Parameter(tn.randn((2, 64), device=device))
        self.bias = tn.nn.Parameter(tn.randn(64, device=device))
        self.output = tn.nn.Linear(64, 2, device=device)

    def forward(self, x: tn.Tensor) -> tn.Tensor:
        # The GEMM, the bias and the squared ReLU are one kernel, whose backward is derived.
        h = tn.fused_matmul(x, self.weight, lambda acc, bias: tn.relu(acc + bias) ** 2, self.bias)
        return self.output.forward(h)


model = Model()
optimizer = tn.optim.AdamW(model.parameters(), lr=0.02)
for _ in range(200):
    optimizer.zero_grad()
    tn.cross_entropy(model(points), labels).backward()
    optimizer.step()

right = tn.argmax(model(points), axis=1) == labels
print(f"accuracy {right.astype(tn.float32).mean():.1%} on {device}")

"""Trains train_torch.py's CNN through DALI's own iterator, alone or under torchrun."""

import torch
import torch.distributed as dist
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from torch import nn
from train_torch import Network, join_ranks, parse_arguments, validate

from dali_cosmo import pipeline


def main() -> None:
    args = parse_arguments(__doc__)
    device = join_ranks()
    is_first = not dist.is_initialized() or dist.get_rank() == 0

    torch.manual_seed(0)
    network = Network().to(device)
    optimizer = torch.optim.Adam(network.parameters())
    state = None
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        state = saved["loader"]
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network

    names = ["x", "y", "valid"]
    options = {"outputs": names, "device": device, "engine": "dali"}
    train_pipe = pipeline(args.spec, args.batch_size, state=state, **options)
    val_pipe = pipeline(args.spec, args.batch_size, split="val", **options)
    train = DALIGenericIterator(train_pipe, names, auto_reset=True)
    val = DALIGenericIterator(val_pipe, names, auto_reset=True)

    def save(steps: int) -> None:
        if args.checkpoint and is_first:
            parts = {
                "network": network.state_dict(),
                "optimizer": optimizer.state_dict(),
                "loader": train_pipe.state_dict(steps=steps),
            }
            partial = args.checkpoint.with_suffix(".part")
            torch.save(parts, partial)
            partial.replace(args.checkpoint)

    steps = 0  # since this pipeline began, since the iterator reads ahead
    for epoch in range(train_pipe.state_dict(steps=0)["epoch"], args.epochs):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.85**epoch
        for [batch] in train:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            steps += 1
            if steps % args.checkpoint_every == 0:
                save(steps)
        save(steps)
        loss, _ = validate(network, (batch for [batch] in val), device)
        if is_first:
            print(f"Epoch {epoch}: validation loss {loss:.4f}")

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

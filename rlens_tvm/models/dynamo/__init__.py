"""The back end for torch.compile, and tuned torch operators."""

"""The one-process reference for packed or masked data. Its attention sees one document at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from reference import Reference


class PackedReference(Reference):
    def losses(self, ids, positions=None, batch=None):
        """A validation gives its `batch`."""
        _, counted, documents = batch or self.samples.read(positions)
        self.documents = np.zeros(counted.shape, int) if documents is None else documents
        _, router_loss, counts = super().losses(ids, positions)
        head = self.weights["embedding.rows.weight" if self.sizes.tie_word_embeddings else "head.rows.weight"]
        logits = self.last_normed @ head.flatten(0, 1).T
        loss = F.cross_entropy(logits[counted], ids[:, 1:][counted], reduction="sum") / max(counted.sum(), 1)
        return loss, router_loss, counts

    def norm(self, *arguments):
        self.last_normed = super().norm(*arguments)
        return self.last_normed

    def attention(self, x, layer):
        alone = super().attention
        rows = []
        for row, numbers in zip(x, self.documents, strict=True):
            documents = row.tensor_split((np.flatnonzero(np.diff(numbers)) + 1).tolist())
            rows.append(torch.cat([alone(document[None], layer)[0] for document in documents]))
        return torch.stack(rows)

    def mixture(self, x, index, positions):
        """Each sample without its padding, weighed by its length."""
        assert not self.config.router.jitter
        lengths = (self.documents >= 0).sum(1)
        rows, loss, counts = [], 0, 0
        for row, length in zip(x, lengths.tolist(), strict=True):
            mixed, own_loss, own_counts = super().mixture(row[None, :length], index, positions)
            rows.append(F.pad(mixed[0], (0, 0, 0, len(row) - length)))
            loss = loss + own_loss * length / lengths.sum()
            counts = counts + own_counts
        return torch.stack(rows), loss, counts

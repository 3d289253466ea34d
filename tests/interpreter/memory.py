"""The memories of ptx.py. An access has an address for each thread, and `who` takes part."""

import numpy as np

SEVERAL = -2


class Fault(AssertionError):
    pass


class Memory:
    """Only the bytes that are `mapped` may be touched. The rest, and all at first, are NaN."""

    def __init__(self, size):
        self.bytes, self.mapped = np.full(size, 0xFF, np.uint8), np.ones(size, bool)

    def locate(self, at, size, who):
        at = at[who]
        if (at % size).any():
            raise Fault("a misaligned address")
        cells = at[:, None] + np.arange(size)
        if not ((at >= 0) & (at + size <= len(self.bytes))).all() or not self.mapped[cells].all():
            raise Fault("an address outside its array")
        return cells

    def read(self, at, size, who):
        found = np.zeros((len(at), size), np.uint8)
        found[who] = self.bytes[self.watch(self.locate(at, size, who), who, writes=False)]
        return found

    def write(self, at, data, who):
        self.bytes[self.watch(self.locate(at, data.shape[1], who), who, writes=True)] = data[who]

    def watch(self, cells, who, writes):
        return cells


class Shared(Memory):
    """For each byte, it knows who has read and written it since they last met."""

    def __init__(self, blocks, width, size):
        self.width, self.size, self.pitch = width, size, size + 15 & -16
        super().__init__(blocks * self.pitch)
        # By reading or writing, then by thread or warp. -1 is nobody.
        self.users = np.full((2, 2, blocks * self.pitch), -1, np.int32)

    def locate(self, at, size, who):
        if not ((at >= 0) & (at + size <= self.size))[who].all():
            raise Fault("an address outside shared memory")
        return super().locate(at + np.arange(len(at)) // self.width * self.pitch, size, who)

    def watch(self, cells, who, writes):
        thread = np.flatnonzero(who)[:, None]
        for level, me in enumerate((thread, thread // 32)):
            for others in self.users[int(not writes) :, level]:
                if ((others[cells] != -1) & (others[cells] != me)).any():
                    raise Fault("a race on shared memory")
            own = self.users[int(writes), level]
            before, own[cells] = own[cells], me
            crowded = ((before != -1) & (before != me)) | (own[cells] != me)
            if writes and crowded.any():
                raise Fault("a race on shared memory")
            own[cells[crowded]] = SEVERAL
        return cells

    def sync_blocks(self, who):
        blocks = who.reshape(-1, self.width).any(1)
        self.users.reshape(2, 2, len(blocks), -1)[:, :, blocks] = -1

    def sync_warps(self, who):
        threads, warps = self.users[:, 0], self.users[:, 1]
        threads[np.isin(warps, np.flatnonzero(who[::32]))] = -1


def _distinct(keys, who, lanes):
    """Each different pair of a group of lanes and a key."""
    return np.divmod(np.unique((np.arange(len(keys)) // lanes << 40 | keys)[who]), 1 << 40)


def conflicts(at, size, who):
    """The passes that banks need beyond the fewest. One pass serves 128 bytes of lanes."""
    unit = max(4, size)
    groups, cells = _distinct(at // unit, who, banks := 128 // unit)
    loads = np.bincount(groups * banks + cells % banks, minlength=len(at)).reshape(-1, banks)
    return int((loads.max(1) - 1).clip(0).sum())


def sectors(at, size, who):
    """The 32-byte sectors that each warp touches, and those that its bytes would fill."""
    different = np.bincount(_distinct(at, who, 32)[0])
    return len(_distinct(at // 32, who, 32)[0]), int(np.ceil(different * size / 32).sum())

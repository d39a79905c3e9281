"""What disks, full volumes and careless copies do to a file."""


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4 if at is None else at] ^= 1
    path.write_bytes(content)


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 3].ljust(len(content), b"\0"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-2])


def delete(path):
    path.unlink()


DAMAGES = (flip_a_bit, zero_the_end, cut_short, delete)

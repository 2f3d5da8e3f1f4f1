"""Applies seeded random file operations to ./tree, and prints a line after each.

Usage: random_changes.py SEED COUNT [FEATURE...]. The features are `links` (hard links), `moves` (renames to and from
$TMPDIR), `modes` (modes that lock the owner out) and `additive` (no removal).
"""

import contextlib
import ctypes
import mmap
import os
import random
import shutil
import stat
import sys

AT_FDCWD, RENAME_EXCHANGE = -100, 2
NAMES = [b"a", b"b", b"c", b"d", b"e f", b"\xff\n"]
generator, features = random.Random(int(sys.argv[1])), sys.argv[3:]
libc = ctypes.CDLL(None)
descriptors = []


def list_paths(is_selected=lambda mode: True):
    walk = os.walk(b"tree")
    paths = sorted(os.path.join(parent, name) for parent, directories, files in walk for name in directories + files)
    return [path for path in paths if os.path.lexists(path) and is_selected(os.lstat(path).st_mode)]


def choose_existing(is_selected=lambda mode: True):
    return generator.choice(list_paths(is_selected))


def choose_path():
    return os.path.join(generator.choice([b"tree", *list_paths(stat.S_ISDIR)]), generator.choice(NAMES))


def generate_bytes():
    return generator.randbytes(generator.choice([0, 4, 4, 4, 5000]))


def open_file(path, flags):
    return os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, 0o644)


def write_file(path, flags):
    descriptor = open_file(path, flags)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.write(descriptor, generate_bytes())
    os.close(descriptor)


def write_with_old_time():
    path = choose_existing(stat.S_ISREG)
    before = os.stat(path)
    write_file(path, 0)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_mapping():
    with open(choose_existing(stat.S_ISREG), "r+b") as file:
        mmap.mmap(file.fileno(), 0)[0] = generator.randrange(256)


def save_atomically():
    path = choose_existing(stat.S_ISREG)
    write_file(b"tree/temporary", os.O_CREAT | os.O_EXCL)
    os.rename(b"tree/temporary", path)


def change_mode():
    path = choose_existing(lambda mode: not stat.S_ISLNK(mode))
    os.chmod(path, generator.choice([0o700, 0o755, 0o770] + [0o555, 0o000, 0o300] * ("modes" in features)))


def move_through_temporary_directory():
    outside = os.path.join(os.environb[b"TMPDIR"], generator.choice(NAMES[:2]))
    if os.path.lexists(outside):
        os.rename(outside, choose_path())
    else:
        os.rename(choose_existing(), outside)


def write_through_outside_link():
    outside = os.path.join(os.environb[b"TMPDIR"], b"link")
    os.link(choose_existing(stat.S_ISREG), outside)
    try:
        write_file(outside, 0)
    finally:
        os.unlink(outside)


operations = [
    lambda: write_file(choose_path(), os.O_CREAT | os.O_TRUNC),
    lambda: write_file(choose_path(), os.O_CREAT | os.O_APPEND),
    lambda: os.mkdir(choose_path()),
    lambda: os.mkdir(choose_path()),
    lambda: os.symlink(generator.choice(NAMES), choose_path()),
    lambda: os.mkfifo(choose_path()) if generator.random() < 0.3 else None,
    lambda: os.setxattr(choose_existing(), "user.key", generate_bytes()[:8], follow_symlinks=False),
    change_mode,
]
if "links" in features:
    operations.append(lambda: os.link(choose_existing(stat.S_ISREG), choose_path()))
if "additive" not in features:
    operations += [
        lambda: os.unlink(choose_existing()),
        lambda: os.unlink(choose_existing()),
        lambda: os.rmdir(choose_existing(stat.S_ISDIR)),
        lambda: shutil.rmtree(choose_existing(stat.S_ISDIR)) if generator.random() < 0.3 else None,
        lambda: os.rename(choose_existing(), choose_path()),
        lambda: os.rename(choose_existing(), choose_existing()),
        lambda: os.rename(choose_existing(stat.S_ISDIR), choose_path()),
        lambda: libc.renameat2(AT_FDCWD, choose_existing(), AT_FDCWD, choose_existing(), RENAME_EXCHANGE),
        lambda: os.truncate(choose_existing(stat.S_ISREG), generator.randrange(8)),
        lambda: os.removexattr(choose_existing(), "user.key", follow_symlinks=False),
        lambda: descriptors.append(open_file(choose_existing(stat.S_ISREG), 0)),
        lambda: os.write(generator.choice(descriptors), generate_bytes()),
        write_with_old_time,
        write_mapping,
        save_atomically,
    ]
    operations += [move_through_temporary_directory] * 2 * ("moves" in features)
    operations += [write_through_outside_link] * ("links" in features)

for index in range(int(sys.argv[2])):
    with contextlib.suppress(OSError, IndexError, ValueError):
        generator.choice(operations)()
    print(index, flush=True)

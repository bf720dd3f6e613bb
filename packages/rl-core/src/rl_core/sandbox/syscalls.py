"""A seccomp filter against system calls that reach past namespaces, or take memory that is not counted."""

import errno
import struct

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)

# Each call's number on those machines. Refused ones answer "not implemented", so libraries fall back.
_REFUSED = {
    # The user's keyrings, and the host's files and log.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "open_by_handle_at": (304, 265),
    "syslog": (103, 116),
    # Memory that belongs to no process and no folder.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    # In a new user namespace the code could mount things. A filter cannot read clone3's flags.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # These could slow the supervisor down.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # Large parts of the kernel that a solution has no use for.
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_CLONE, _MMAP, _PRLIMIT, _SOCKET = (56, 220), (9, 222), (302, 261), (41, 198)
_CLONE_NEWUSER, _SHARED_ANONYMOUS, _X32_CALLS = 0x10000000, 0x21, 0x40000000
_AF_UNIX, _AF_INET, _AF_INET6 = 1, 2, 10

# Classic BPF. An instruction is (operation, instructions to skip if true, to skip if false, operand).
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def seccomp_filter(machine: str) -> bytes:
    """The filter as bubblewrap's `--seccomp` reads it."""
    column = MACHINES.index(machine)
    program = [
        (_LOAD, 0, 0, _ARCH_OFFSET),
        (_IF_EQUAL, 1, 0, _AUDIT_ARCH[column]),  # 32-bit calls have other numbers
        _REFUSE,
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_IF_AT_LEAST, 0, 1, _X32_CALLS),
        _REFUSE,
    ]
    for numbers in _REFUSED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    # Each test of an argument falls through to refuse the call, or skips that to allow it.
    for numbers, argument, test in (
        (_CLONE, 0, [(_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER)]),
        # Shared pages without a file stay in memory after they have left every process.
        (_MMAP, 3, [(_AND, 0, 0, _SHARED_ANONYMOUS), (_IF_EQUAL, 0, 1, _SHARED_ANONYMOUS)]),
        (_PRLIMIT, 0, [(_IF_EQUAL, 1, 0, 0)]),  # only on itself
        # A network namespace does not confine every family: vsock reaches a virtual machine's host.
        (
            _SOCKET,
            0,
            [(_IF_EQUAL, 3, 0, _AF_UNIX), (_IF_EQUAL, 2, 0, _AF_INET), (_IF_EQUAL, 1, 0, _AF_INET6)],
        ),
    ):
        rule = [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * argument), *test, _REFUSE, _ALLOW]
        program += [(_IF_EQUAL, 0, len(rule), numbers[column]), *rule]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, _ALLOW])

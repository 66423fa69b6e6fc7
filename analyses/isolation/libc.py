"""What isolation needs to know about the C library."""

ALLOCATORS = frozenset(
    {
        "malloc",
        "calloc",
        "realloc",
        "memalign",
        "aligned_alloc",
        "posix_memalign",
        "strdup",
        "strndup",
        "mmap",
        "mmap64",
    }
)
LONG_JUMPS = frozenset({"longjmp", "_longjmp", "siglongjmp", "__longjmp_chk", "setcontext", "swapcontext"})

RETURN_POINTER = frozenset(
    """memcpy memmove mempcpy memset memchr memrchr strcpy stpcpy strncpy strcat strncat strchr strrchr strstr realloc
    __memcpy_chk __memmove_chk __mempcpy_chk __memset_chk __strcpy_chk __strncpy_chk __strcat_chk""".split()  # noqa: SIM905
)
"""Their result may point into what an argument points to."""

BORROWERS = (
    RETURN_POINTER
    | ALLOCATORS
    | frozenset(
        """free munmap mlock munlock madvise memcmp bcmp strlen strnlen strcmp strncmp bzero explicit_bzero
        __explicit_bzero_chk read __read_chk write pread pwrite recv send fread fwrite getrandom getentropy
        open close fclose time getpid getenv secure_getenv snprintf __snprintf_chk fprintf __fprintf_chk
        pthread_mutex_lock pthread_mutex_unlock __errno_location __tls_get_addr __stack_chk_fail abort""".split()  # noqa: SIM905
    )
)
"""These keep no pointer that they are given, have small frames, and return nothing outside rax."""

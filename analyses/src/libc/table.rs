//! The models, each with the names that share it.

use super::Argument::{Address, Callback, Count, Filler, Handle, Kept, Number, Reads, Updates, Writes};
use super::Effect::{self, *};
use super::{Alignment, Allocation, Argument, Contents, Extent, Model, Position, Returned};

const STRING: Argument = Reads(Extent::String);
const POINTER_OUTPUT: Argument = Writes(Extent::Bytes(8));
const FIRST: Returned = Returned::Argument(0);
const WITHIN_FIRST: Returned = Returned::Within(0);
const COPY: Effect = Copy { to: 0, from: 1 };
const SET: Effect = Fill { value: Some(1) };
const WIPE: Effect = Fill { value: None };
const MALLOC: Alignment = Alignment::Bytes(16);

#[rustfmt::skip]
pub(super) static MODELS: &[(&str, Model)] = &[
    // Blocks of memory.
    ("memcpy memmove", leaf(COPY, &[output(2), input(2), Count]).returns(FIRST)),
    ("__memcpy_chk __memmove_chk", leaf(COPY, &[output(2), input(2), Count, Number]).returns(FIRST)),
    ("mempcpy", leaf(COPY, &[output(2), input(2), Count]).returns(WITHIN_FIRST)),
    ("__mempcpy_chk", leaf(COPY, &[output(2), input(2), Count, Number]).returns(WITHIN_FIRST)),
    ("bcopy", quick(Copy { to: 1, from: 0 }, &[input(2), output(2), Count])),
    ("memset", leaf(SET, &[output(2), Filler, Count]).returns(FIRST)),
    ("memset_explicit", quick(SET, &[output(2), Filler, Count]).returns(FIRST)),
    ("__memset_chk", leaf(SET, &[output(2), Filler, Count, Number]).returns(FIRST)),
    ("bzero", quick(WIPE, &[output(1), Count])),
    ("explicit_bzero", leaf(WIPE, &[output(1), Count])),
    ("__explicit_bzero_chk", leaf(WIPE, &[output(1), Count, Number])),
    ("memcmp bcmp __memcmpeq", leaf(Compare, &[input(2), input(2), Count])),
    ("memchr memrchr", leaf(Search, &[input(2), Number, Count]).returns(WITHIN_FIRST)),
    ("memmem", quick(Search, &[input(1), Count, input(3), Count]).returns(WITHIN_FIRST)),
    ("qsort", other(CallsBack, &[Updates(Extent::Product(1, 2)), Count, Count, Callback])),

    // Strings.
    ("strlen", leaf(Search, &[STRING])),
    ("strnlen", quick(Search, &[string_within(1), Count])),
    ("strchr strrchr strchrnul", quick(Search, &[STRING, Number]).returns(WITHIN_FIRST)),
    ("strstr strcasestr strpbrk", quick(Search, &[STRING, STRING]).returns(WITHIN_FIRST)),
    ("strspn strcspn", quick(Search, &[STRING, STRING])),
    ("strcmp strcasecmp", quick(Compare, &[STRING, STRING])),
    ("strncmp strncasecmp", quick(Compare, &[string_within(2), string_within(2), Count])),
    ("strcpy", quick(COPY, &[Writes(Extent::String), STRING]).returns(FIRST)),
    ("__strcpy_chk", quick(COPY, &[Writes(Extent::String), STRING, Number]).returns(FIRST)),
    ("stpcpy", quick(COPY, &[Writes(Extent::String), STRING]).returns(WITHIN_FIRST)),
    ("strncpy", quick(COPY, &[output(2), string_within(2), Count]).returns(FIRST)),
    ("__strncpy_chk", quick(COPY, &[output(2), string_within(2), Count, Number]).returns(FIRST)),
    ("strcat", quick(Append, &[Updates(Extent::String), STRING]).returns(FIRST)),
    ("__strcat_chk", quick(Append, &[Updates(Extent::String), STRING, Number]).returns(FIRST)),
    ("strncat", quick(Append, &[Updates(Extent::String), string_within(2), Count]).returns(FIRST)),
    ("strtol strtoul strtoll strtoull __isoc23_strtol __isoc23_strtoul __isoc23_strtoll __isoc23_strtoull", quick(Parse, &[STRING, POINTER_OUTPUT, Number])),
    ("snprintf", small(Format, &[output(1), Count, STRING]).and_more()),
    ("sprintf", small(Format, &[Writes(Extent::String), STRING]).and_more()),
    ("__sprintf_chk", small(Format, &[Writes(Extent::String), Number, Number, STRING]).and_more()),
    ("__snprintf_chk", small(Format, &[output(1), Count, Number, Number, STRING]).and_more()),

    // The heap, and mappings.
    ("malloc", allocator(&[Count], Extent::Count(0), MALLOC, Contents::Undefined)),
    ("_Znwm _Znam __cxa_allocate_exception", allocator(&[Count], Extent::Count(0), MALLOC, Contents::Undefined).may_throw()),
    ("calloc", allocator(&[Count, Count], Extent::Product(0, 1), MALLOC, Contents::Zero)),
    ("realloc", allocator(&[Updates(Extent::Unknown), Count], Extent::Count(1), MALLOC, Contents::CopyOfFirst)),
    ("aligned_alloc memalign", allocator(&[Number, Count], Extent::Count(1), Alignment::Argument(0), Contents::Undefined)),
    ("posix_memalign", allocator(&[POINTER_OUTPUT, Number, Count], Extent::Count(2), Alignment::Argument(1), Contents::Undefined)
        .returns(Returned::Number)),
    ("strdup", allocator(&[STRING], Extent::String, MALLOC, Contents::CopyOfFirst)),
    ("strndup", allocator(&[string_within(1), Count], Extent::StringWithin(1), MALLOC, Contents::CopyOfFirst)),
    ("mmap mmap64", allocator(&[Address, Count, Number, Number, Number, Number], Extent::Count(1), Alignment::Bytes(4096), Contents::Mapped)),
    ("free", quick(Free, &[Address])),
    ("_ZdlPv _ZdaPv __cxa_free_exception", other(Free, &[Address])),
    ("_ZdlPvm _ZdaPvm", other(Free, &[Address, Count])),
    ("munmap", quick(Free, &[Address, Count])),
    ("mlock munlock", small(Service, &[Address, Count])),
    ("madvise mprotect", small(Service, &[Address, Count, Number])),

    // Input and output.
    ("read", small(Receive, &[Number, output(2), Count])),
    ("__read_chk pread pread64 recv", small(Receive, &[Number, output(2), Count, Number])),
    ("fread", small(Receive, &[Writes(Extent::Product(1, 2)), Count, Count, Handle])),
    ("getrandom", small(Random, &[output(1), Count, Number])),
    ("getentropy arc4random_buf", small(Random, &[output(1), Count])),
    ("arc4random", small(Random, &[])),
    ("arc4random_uniform", small(Random, &[Number])),
    ("write", small(Send, &[Number, input(2), Count])),
    ("pwrite pwrite64 send", small(Send, &[Number, input(2), Count, Number])),
    ("fwrite", small(Send, &[Reads(Extent::Product(1, 2)), Count, Count, Handle])),
    ("puts perror", other(Send, &[STRING])),
    ("fputs", other(Send, &[STRING, Handle])),
    ("putchar", other(Send, &[Number])),
    ("fputc putc", other(Send, &[Number, Handle])),
    ("printf", other(Format, &[STRING]).and_more()),
    ("__printf_chk", other(Format, &[Number, STRING]).and_more()),
    ("fprintf", small(Format, &[Handle, STRING]).and_more()),
    ("__fprintf_chk", small(Format, &[Handle, Number, STRING]).and_more()),
    ("open open64", small(Service, &[STRING, Number, Number])),
    ("fopen fopen64", other(Service, &[STRING, STRING]).returns(Returned::Foreign)),
    ("close", small(Service, &[Number])),
    ("fclose", small(Service, &[Handle])),
    ("fflush", other(Service, &[Handle])),
    ("fstat fstat64", other(Service, &[Number, Writes(Extent::Bytes(144))])),
    ("stat stat64", other(Service, &[STRING, Writes(Extent::Bytes(144))])),
    ("poll", other(Service, &[Updates(Extent::Unknown), Count, Number])),
    ("fcntl ioctl", other(Service, &[Number, Number, Updates(Extent::Unknown)])),
    ("syscall", other(SystemCall, &[Number]).and_more()),

    // The process, and time.
    ("getpid getuid geteuid getgid getegid getpagesize pthread_self", quick(Service, &[])),
    ("clock rand random sched_yield", other(Service, &[])),
    ("__ctype_b_loc __ctype_tolower_loc __ctype_toupper_loc", quick(Service, &[]).returns(Returned::Foreign)),
    ("sysconf getauxval", other(Service, &[Number])),
    ("getenv secure_getenv", small(Service, &[STRING]).returns(Returned::Foreign)),
    ("time", small(Service, &[Writes(Extent::Bytes(8))])),
    ("gettimeofday", other(Service, &[Writes(Extent::Bytes(16)), Writes(Extent::Bytes(8))])),
    ("clock_gettime", other(Service, &[Number, Writes(Extent::Bytes(16))])),
    ("nanosleep", other(Service, &[Reads(Extent::Bytes(16)), Writes(Extent::Bytes(16))])),
    ("__errno_location", leaf(Service, &[]).returns(Returned::Errno)),
    ("__tls_get_addr", quick(Service, &[Handle]).returns(Returned::ThreadLocal)),
    ("__tls_descriptor", quick(Service, &[]).returns(Returned::ThreadLocal)),
    ("abort __stack_chk_fail", small(Service, &[])),
    ("_exit raise", other(Service, &[Number])),
    ("__assert_fail", other(Send, &[STRING, STRING, Number, STRING])),
    ("exit", other(CallsBack, &[Number])),
    ("fork __gmon_start__", other(CallsBack, &[])),
    ("longjmp _longjmp siglongjmp __longjmp_chk", other(LongJump, &[Handle, Number])),
    ("setcontext", other(LongJump, &[Handle])),
    ("swapcontext", other(LongJump, &[Handle, Handle])),

    // Threads.
    ("pthread_mutex_lock pthread_mutex_unlock", small(Service, &[Handle])),
    ("pthread_mutex_trylock pthread_mutex_destroy pthread_rwlock_rdlock pthread_rwlock_wrlock pthread_rwlock_unlock
      pthread_rwlock_destroy", other(Service, &[Handle])),
    ("pthread_mutex_init pthread_rwlock_init", other(Service, &[Handle, Handle])),
    ("pthread_getspecific", other(Service, &[Number]).returns(Returned::Specific)),
    ("pthread_setspecific", other(SetSpecific, &[Number, Kept])),
    ("pthread_once", other(CallsBack, &[Handle, Callback])),
    ("pthread_create", other(CallsBack, &[POINTER_OUTPUT, Handle, Callback, Kept])),

    // The C++ runtime, and start-up code.
    ("__cxa_atexit", other(CallsBack, &[Callback, Kept, Kept])),
    ("__cxa_throw", other(CallsBack, &[Kept, Kept, Callback])),
    ("__cxa_finalize _Unwind_Resume", other(CallsBack, &[Handle])),
    ("__cxa_end_catch __cxa_rethrow", other(CallsBack, &[])),
    ("__cxa_begin_catch", other(Service, &[Kept]).returns(Returned::Foreign)),
    ("__cxa_guard_acquire __cxa_guard_release", other(Service, &[Updates(Extent::Bytes(8))])),
    ("_ITM_deregisterTMCloneTable", other(Service, &[Address])),
    ("_ITM_registerTMCloneTable", other(Service, &[Kept, Count])),
];

/// What only the timing analysis needs: further ways to random bytes, to copy a string, and to start a thread.
#[rustfmt::skip]
pub(super) static TIMING_MODELS: &[(&str, Model)] = &[
    ("fread_unlocked", other(Receive, &[Writes(Extent::Product(1, 2)), Count, Count, Handle])),
    ("__fread_chk __fread_unlocked_chk", other(Receive, &[Writes(Extent::Product(2, 3)), Number, Count, Count, Handle])),
    ("__pread_chk __pread64_chk", other(Receive, &[Number, output(2), Count, Number, Number])),
    ("fgetc getc fgetc_unlocked getc_unlocked _IO_getc", other(Receive, &[Handle])),
    ("fgets", other(Receive, &[output(1), Count, Handle]).returns(WITHIN_FIRST)),
    ("_ZNSi4readEPcl", other(Receive, &[Handle, output(2), Count]).returns(FIRST)),
    ("_ZNSt13random_device9_M_getvalEv _ZNSt3__113random_deviceclEv", other(Random, &[Handle])),
    ("GOMP_parallel", other(CallsBack, &[Callback, Kept, Number, Number])),
    ("omp_get_thread_num omp_get_num_threads omp_get_max_threads GOMP_barrier", other(Service, &[])),
    ("omp_set_num_threads", other(Service, &[Number])),
    ("call_once", other(CallsBack, &[Handle, Callback])),
    ("thrd_create", other(CallsBack, &[POINTER_OUTPUT, Callback, Kept])),
    ("__strncat_chk", other(Append, &[Updates(Extent::String), string_within(2), Count, Number]).returns(FIRST)),
    ("__stpcpy_chk", other(COPY, &[Writes(Extent::String), STRING, Number]).returns(WITHIN_FIRST)),
];

pub(super) const INSPECT_A_STRING: &str =
    "atoi atol atoll atof strtod strtof sscanf vsscanf strtok strtok_r strcoll rawmemchr
    memccpy wcslen wcscmp wmemcmp mbstowcs bsearch";
pub(super) const INSPECT_AN_INTEGER: &str =
    "toupper tolower isalnum isalpha isdigit isxdigit islower isupper isprint isspace";
pub(super) const INSPECT_A_REAL: &str =
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sincos erf ldexp scalbn frexp
    floor ceil trunc round lround llround rint lrint llrint";
pub(super) const INSPECT_TWO_REALS: &str = "pow fmod hypot atan2";
pub(super) const RANDOM_SOURCES: &str =
    "RAND_bytes RAND_bytes_ex RAND_priv_bytes RAND_priv_bytes_ex randombytes randombytes_buf
    randombytes_random randombytes_uniform gcry_randomize gcry_random_bytes gcry_random_bytes_secure gnutls_rnd
    OQS_randombytes";

const fn input(count: Position) -> Argument {
    Reads(Extent::Count(count))
}

const fn output(count: Position) -> Argument {
    Writes(Extent::Count(count))
}

const fn string_within(count: Position) -> Argument {
    Reads(Extent::StringWithin(count))
}

/// Promises nothing about how it runs. Each of the next three adds one promise.
const fn other(effect: Effect, arguments: &'static [Argument]) -> Model {
    let returned = Returned::Number;
    Model {
        arguments,
        variadic: false,
        effect,
        returned,
        spills_nothing: false,
        always_returns: false,
        small_frame: false,
    }
}

const fn small(effect: Effect, arguments: &'static [Argument]) -> Model {
    Model { small_frame: true, ..other(effect, arguments) }
}

const fn quick(effect: Effect, arguments: &'static [Argument]) -> Model {
    Model { always_returns: true, ..small(effect, arguments) }
}

const fn leaf(effect: Effect, arguments: &'static [Argument]) -> Model {
    Model { spills_nothing: true, ..quick(effect, arguments) }
}

const fn allocator(arguments: &'static [Argument], size: Extent, alignment: Alignment, contents: Contents) -> Model {
    quick(Allocate(Allocation { size, alignment, contents }), arguments).returns(Returned::New)
}

impl Model {
    const fn returns(self, returned: Returned) -> Self {
        Self { returned, ..self }
    }

    const fn and_more(self) -> Self {
        Self { variadic: true, ..self }
    }

    /// The application may also replace it.
    const fn may_throw(self) -> Self {
        Self { always_returns: false, small_frame: false, ..self }
    }
}

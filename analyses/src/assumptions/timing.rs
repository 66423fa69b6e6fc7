//! What a timing verdict rests on.

assumptions! { "Timing";
    MEMORY_SAFETY = "memory safety":
        "the code is memory-safe: a pointer stays in its object, what is uninitialised is not read, and no length or \
         loop count reaches 2^46";
    STATED_SECRETS = "no other secrets":
        "nothing is secret but what the policy names, random bytes, and what the listed functions make of those";
    NO_OVERLAP = "arguments do not overlap":
        "the objects behind different arguments, and behind different pointers that the application left in them, are \
         distinct unless the policy has `in_place`. So are those behind global pointers, and new blocks, unless the \
         library is seen to link them";
    FIXED_TIME = "fixed-time instructions":
        "integer, bitwise, vector-integer and cryptographic instructions take the same time for all operands, which \
         Intel's processors from Ice Lake on promise only with DOITM set";
    CONTEXTS = "contexts come from the listed functions":
        "the secrets and pointers in a context are ones that the functions in `after` can leave there, and a context whose \
         setup failed is not used";
    FIXED_ARGUMENTS = "fixed arguments":
        "the verdict holds only for the `fixed` values, and for contexts that no unlisted function has changed since";
    INDEX_IN_BUFFER = "an index lies within its buffer":
        "an index that a context keeps lies within its buffer or just before it, so a write at `buffer[used]` stops \
         short of `used`, of another such index, and of a pointer to a function";
    POINTERS_OUTLAST_BUFFERS = "buffers end before pointers":
        "a write of secret data that the analysis finds no end for does not replace a pointer that is used later, unless \
         that lies in its first 16 bytes";
    LOOP_LIMITS = "loops meet their limits":
        "a pointer or a count that a loop moves until it equals a limit neither starts past that limit nor steps over it";
    FUNCTION_TABLES = "tables of functions":
        "an index with no known bound into a constant table of functions stops before the next address that the library names";
    SIZES = "sizes are true":
        "a pointer with a constant `size` is not null, and a write that the analysis finds no end for stays within the \
         `size` that the policy gives";
    DECLASSIFIED_BUFFERS = "declassified buffers":
        "a buffer that is declassified with no constant `size` is all that the call writes from there up to the next \
         buffer that it is given";
    ALIGNED_ELEMENTS = "aligned elements":
        "the elements of a table that the caller provides are aligned to their size";
    PUBLIC_RANDOM = "public random bytes":
        "the random bytes drawn under a function with `public_random` are no secret";
    RANDOM_CALLBACKS = "random callbacks":
        "a `random` callback counts its length in bytes, and its result is no secret if it fills a buffer and the \
         caller only tests, stores or returns that result";
    BOOKKEEPING = "bookkeeping":
        "a function that the policy lists under `bookkeeping` handles no secret unless it is given one or a global \
         holds one";
    SELF_TESTS = "self-tests":
        "a long or recursive call that is given only constants and draws no random bytes handles no secret, if no \
         global holds one, or if it calls its caller again and names no such global";
    BOUNDARY = "code outside the library":
        "code outside the library does not leak a secret that it is given";
    CALLBACKS = "callbacks":
        "a function of the application that the library calls gives it no new secret. In what it is not handed, it \
         changes only the library's variables and the flags in an argument";
    OWN_CANDIDATES = "calls through unknown pointers":
        "a pointer that the application supplies leads to its own code, or to a function that the library keeps in a \
         field at the same offset";
    DISPATCH_VARIABLES = "dispatch variables":
        "a variable that holds the library's own functions, and that no code sets from outside by name, leads only to \
         those or to others of the library with as many arguments";
    INSTALLED_TABLES = "installed tables":
        "a table of functions that the application installs in a global, in place of the library's own, behaves like \
         one of the library's";
    REPLACED_LIBC = "stand-ins for the C library":
        "a function that the application installs in place of one of the C library's, such as `malloc`, behaves like it";
    FAILURE_HANDLERS = "failure handlers":
        "a large function that never returns, such as the one behind Rust's `panic!`, looks at no secret";
    STATED_LIMITS = "stated limits":
        "no call goes outside a buffer's object or past the policy's `loop_bound`; one that does gets the right result, \
         but may leak";
    CACHE_MODEL = "the cache model":
        "under total-time, the data cache evicts the least recently used line, and nothing else uses it during a call";
}

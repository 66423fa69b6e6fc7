// Exceptions thrown in, caught in and passing through a library. exceptions_main.cc prints the trail they leave.
#include <cstdio>
#include <stdexcept>
#include <string>

namespace {
struct Guard {
    const char *name;
    ~Guard() { std::printf("~%s ", name); }
};
struct Private {
    int code;
};
}  // namespace

void fail(int how) {
    Guard guard{"fail"};
    switch (how) {
    case 1: throw std::out_of_range("range");
    case 2: throw Private{7};
    case 3: throw 3.5;
    case 4: throw std::string("text");
    case 5: throw 5;
    }
}

int catch_some(int how) {
    Guard outer{"outer"};
    try {
        Guard inner{"inner"};
        fail(0);
        fail(how);
    } catch (const std::logic_error &error) {
        return error.what()[0];
    } catch (Private error) {
        return error.code;
    } catch (double) {
        throw;
    }
    return 0;
}

int catch_all(int how) try { return catch_some(how); } catch (...) { return -1; }

void pass_through(void (*callback)()) {
    Guard guard{"through"};
    callback();
}

void only_integers(int how) throw(int, double) { fail(how); }

void never_throws(int how) noexcept { fail(how); }

// A C++ library that throws, and that lets its callback's exceptions pass or catches them.
#include <stdexcept>

namespace {
struct Counted {
    int &count;
    ~Counted() { count++; }
};
}

extern "C" void throwing_throw(int *destroyed)
{
    Counted counted{*destroyed};
    throw std::runtime_error("from the library");
}

extern "C" void throwing_pass(void (*callback)(), int *destroyed)
{
    Counted counted{*destroyed};
    callback();
}

extern "C" int throwing_catch(void (*callback)())
{
    try {
        callback();
    } catch (int number) {
        return number;
    }
    return 0;
}

// Exceptions across the border, in both directions. It loads two isolated libraries.
#include <stdexcept>
#include <sys/mman.h>

extern "C" {
#include "host.h"
void throwing_throw(int *destroyed);
void throwing_pass(void (*callback)(), int *destroyed);
int throwing_catch(void (*callback)());
}

static void throw_seven()
{
    throw 7;
}

static void exceptions()
{
    long size = 0;
    for (int round = 0; round < 50; round++) {
        int destroyed = 0, caught = 0;
        try {
            throwing_throw(&destroyed);
        } catch (const std::runtime_error &error) {
            caught += keys_are_closed() && !strcmp(error.what(), "from the library");
        }
        try {
            throwing_pass(throw_seven, &destroyed);
        } catch (int number) {
            caught += keys_are_closed() && number == 7;
        }
        CHECK(caught == 2 && destroyed == 2 && throwing_catch(throw_seven) == 7 && keys_are_closed());
        size = size ?: kilobytes("VmSize");
    }
    CHECK(kilobytes("VmSize") == size);
}

static void uncaught()
{
    int destroyed = 0;
    std::set_terminate([] { _exit(!keys_are_closed()); });
    throwing_pass(throw_seven, &destroyed);
    CHECK(false);
}

static void keys_left()
{
    int destroyed = 0, left = 0;
    throwing_pass([] { vault_call(&masked, nothing, nullptr); }, &destroyed);
    while (pkey_alloc(0, 0) > 0)
        left++;
    printf("%d\n", left);
}

int main(int, char **argv)
{
    SCENARIO(exceptions);
    SCENARIO(uncaught);
    SCENARIO(keys_left);
    return 2;
}

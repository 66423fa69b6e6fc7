#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <exception>

int catch_some(int), catch_all(int);
void pass_through(void (*)()), only_integers(int), never_throws(int);

template <class Call> static void attempt(Call call) {
    try {
        call();
    } catch (double) {
        std::printf("double");
    } catch (int value) {
        std::printf("int %d", value);
    } catch (...) {
        std::printf("other");
    }
    std::puts("");
}

int main() {
    std::set_unexpected([] { throw 99; });
    for (int how = 0; how < 6; how++) {
        attempt([=] { std::printf("%d ", catch_all(how)), std::printf("%d", catch_some(how)); });
        attempt([=] { only_integers(how); });
    }
    attempt([] { pass_through([] { throw 1; }); });
    pthread_t thread;
    pthread_create(&thread, nullptr, [](void *) -> void * { return pass_through([] { pthread_exit(nullptr); }), nullptr; }, nullptr);
    pthread_join(thread, nullptr);
    std::set_terminate([] { std::puts("terminated"), std::exit(0); });
    attempt([] { never_throws(5); });
    return 1;
}

// What a C library may do beside a copy that the checker watches.
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

long read_zeros(void* into, int size) { return read(open("/dev/zero", O_RDONLY), into, size); }

static sigjmp_buf recovery;

static void recover(int number) { siglongjmp(recovery, number); }

int survive_faults(int times) {
    volatile char* closed = mmap(0, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct sigaction ours = {.sa_handler = recover}, before;
    sigaction(SIGSEGV, &ours, &before);
    volatile int survived = 0;
    if (sigsetjmp(recovery, 1)) ++survived;
    if (survived < times) *closed = 1;
    sigaction(SIGSEGV, &before, 0);
    return survived;
}

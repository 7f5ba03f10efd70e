/* Preloaded into a process, this adds to its wall clock the 64-bit number of seconds in the file $CLOCK_SKEW_FILE.
   The file is mapped, so overwriting it steps the clock. libfaketime 0.9.10 breaks Python's time.sleep. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static volatile const int64_t *skew_seconds;

__attribute__((constructor)) static void map_skew_file(void) {
    int descriptor = open(getenv("CLOCK_SKEW_FILE"), O_RDONLY);
    skew_seconds = mmap(NULL, sizeof *skew_seconds, PROT_READ, MAP_SHARED, descriptor, 0);
    if (skew_seconds == MAP_FAILED) abort();
    close(descriptor);
}

int clock_gettime(clockid_t clock, struct timespec *result) {
    int status = syscall(SYS_clock_gettime, clock, result);
    if (clock == CLOCK_REALTIME && skew_seconds) result->tv_sec += *skew_seconds;
    return status;
}

time_t time(time_t *result) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (result) *result = now.tv_sec;
    return now.tv_sec;
}

/* Python's locks pass a wall-clock deadline, which the kernel compares with the real clock. */
int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
    struct timespec real_deadline = {deadline->tv_sec - *skew_seconds, deadline->tv_nsec};
    return sem_clockwait(semaphore, CLOCK_REALTIME, &real_deadline);
}

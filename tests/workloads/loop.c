/* loop THREADS PAIRS KEPT [wait]: each thread allocates and frees PAIRS times, then KEPT blocks are left live. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cann.h"

static long pairs;

static void *churn(void *argument) {
    aclrtSetDevice(0);
    for (long i = 0; i < pairs; i++) {
        void *block;
        if (aclrtMalloc(&block, 1000 + (size_t)argument, 0) || aclrtFree(block)) abort();
    }
    return NULL;
}

static void pause_if(int wanted) {
    if (!wanted) return;
    puts("@null");
    fflush(stdout);
    if (getchar() == EOF) exit(0);
}

int main(int count, char **arguments) {
    long threads = atol(arguments[1]), kept = atol(arguments[3]);
    pairs = atol(arguments[2]);
    aclrtSetDevice(0);
    do {
        pause_if(count > 4);
        void *block;
        for (long i = 0; i < kept; i++)
            if (aclrtMalloc(&block, 77, 0)) abort(); /* kept */
        pthread_t ids[64];
        for (long i = 0; i < threads; i++) pthread_create(&ids[i], NULL, churn, (void *)i);
        for (long i = 0; i < threads; i++) pthread_join(ids[i], NULL);
    } while (count > 4);
    return 0;
}

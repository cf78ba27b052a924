/* For LD_PRELOAD: opening a file under a folder named `distant` takes 5 ms, as on a busy shared file system. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#define DELAYED(name)                                                                          \
    int name(const char *path, int flags, ...) {                                               \
        static int (*real)(const char *, int, ...);                                            \
        va_list rest;                                                                          \
        va_start(rest, flags);                                                                 \
        int creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;                   \
        int mode = creates ? va_arg(rest, int) : 0;                                            \
        va_end(rest);                                                                          \
        if (!real) real = dlsym(RTLD_NEXT, #name);                                             \
        if (strstr(path, "/distant/")) usleep(5000);                                           \
        return real(path, flags, mode);                                                        \
    }

DELAYED(open)
DELAYED(open64)

/* libms_tools_ext.so: the marker API, which does nothing unless a tool has hooked it. */
#include "cann.h"

static uint64_t last_range;

CANN_API uint64_t mstxRangeStartA(const char *message, void *stream) { return ++last_range; }
CANN_API uint64_t mstxDomainRangeStartA(void *domain, const char *message, void *stream) { return ++last_range; }

// Writes llama.cpp's embeddings of one square RGB image: MODEL MMPROJ PIXELS SIDE TOKENS OUTPUT
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "llama.h"
#include "mtmd.h"

int main(int, char **argv) {
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    mtmd_context_params params = mtmd_context_params_default();
    params.n_threads = 1;
    params.warmup = false;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.image_min_tokens = params.image_max_tokens = std::stoi(argv[5]);  // So none is resized.
    mtmd_context *context = model ? mtmd_init_from_file(argv[2], model, params) : nullptr;
    if (!context) return 1;

    std::ifstream file(argv[3], std::ios::binary);
    std::vector<unsigned char> pixels(std::istreambuf_iterator<char>(file), {});
    const mtmd_bitmap *image = mtmd_bitmap_init(std::stoi(argv[4]), std::stoi(argv[4]), pixels.data());
    std::string marker = mtmd_default_marker();
    mtmd_input_text text = {marker.c_str(), marker.size(), false, true};
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    if (mtmd_tokenize(context, chunks, &text, &image, 1)) return 2;

    for (size_t index = 0; index < mtmd_input_chunks_size(chunks); index++) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, index);
        if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) continue;
        if (mtmd_encode_chunk(context, chunk)) return 3;
        size_t count = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd_inp(model);
        std::ofstream(argv[6], std::ios::binary)
            .write(reinterpret_cast<char *>(mtmd_get_output_embd(context)), count * sizeof(float));
        return 0;
    }
    return 4;
}

# A guest that needs only firmware. It writes round number N to the disk and reads it back into
# page N % 64, which nothing else writes. It ends QEMU if a page has lost its number 64 rounds later.
        .code16
        xor     %ax, %ax
        mov     %ax, %ds
        xor     %ebp, %ebp
round:  inc     %ebp
        mov     %ebp, 0x8000
        movw    $0x0800, segment
        mov     $0x4300, %ax
        call    transfer

        mov     %bp, %bx
        and     $63, %bx
        shl     $8, %bx
        add     $0x1000, %bx
        mov     %bx, segment
        mov     %bx, %fs
        mov     %ebp, %ecx
        sub     $64, %ecx
        jbe     read
        cmp     %ecx, %fs:0
        jne     fail
read:   mov     $0x4200, %ax
        call    transfer
        cmp     %ebp, %fs:0
        je      round
fail:   out     %al, $0xf4

transfer:
        movw    $1, sectors
        mov     $packet, %si
        mov     $0x80, %dl
        int     $0x13
        jc      fail
        ret

packet: .word   16
sectors:.word   1
        .word   0
segment:.word   0
        .quad   1

        .org    510
        .word   0xaa55
